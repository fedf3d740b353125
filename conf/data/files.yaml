# Set data.path to a file, a folder or a glob.
source: files
