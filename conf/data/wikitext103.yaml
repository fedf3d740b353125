# Each row, a paragraph or a heading, is a document.
source: hf
hub_name: Salesforce/wikitext
hub_config: wikitext-103-raw-v1
text_field: text
vocab_size: 16384
val_split: validation
