"""`safetune train` for other launchers, such as DeepSpeed's or torchrun.

deepspeed --num_gpus 8 launch/train.py [RECIPE] [key=value ...]
"""

from safetune.cli import train_from_launcher

if __name__ == "__main__":
    train_from_launcher()
