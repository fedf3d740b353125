from freetf.cli.main import main

main()
