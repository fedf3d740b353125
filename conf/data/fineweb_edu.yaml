source: hf
hub_name: HuggingFaceFW/fineweb-edu
hub_config: sample-10BT
text_field: text
vocab_size: 32768
seq_len: 1024
