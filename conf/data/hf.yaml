# Set data.hub_name to a dataset on the hub, or data.path to a local one.
source: hf
