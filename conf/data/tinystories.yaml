source: hf
hub_name: roneneldan/TinyStories
text_field: text
