hub: null
revision: null
lora: null
gradient_checkpointing: false
