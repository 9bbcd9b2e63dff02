"""For other launchers: `deepspeed --num_gpus 8 launch/train.py [RECIPE] [key=value ...]`, or torchrun."""

from safetune.cli import train_from_launcher

if __name__ == "__main__":
    train_from_launcher()
