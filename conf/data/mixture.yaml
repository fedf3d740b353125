# Add each source like this: '+data.sources.books={path:books,weight:3}'
source: mixture
