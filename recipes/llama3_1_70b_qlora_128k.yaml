# Llama 3.1 70B with QLoRA on 128K tokens, each row split over 8 GPUs of 16 GB. The model is gated.
# Dolly's rows are short, so give it long rows of your own with data.train=FILE.
# Terms: meta-llama/Llama-3.1-70B-Instruct is under the Llama 3.1 Community License.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: llama3_1_70b_qlora
data: {max_length: 131072}
train: {global_batch: 8}
hardware: {gpu: 16GiB, num_gpus: 8}
zero: {sequence_parallel: 8}
