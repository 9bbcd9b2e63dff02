# Llama 3.1 70B with QLoRA on its whole context, with each row shared by 8 cards. The model is gated.
# Give it long rows of your own with data.train=FILE.
# Terms: meta-llama/Llama-3.1-70B-Instruct is under the Llama 3.1 Community License.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: llama3_1_70b_qlora
data: {max_length: 131072}
train: {global_batch: 8}
hardware: {gpu: 16GiB, num_gpus: 8}
zero: {sequence_parallel: 8}
