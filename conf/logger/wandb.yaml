name: wandb
online: true
