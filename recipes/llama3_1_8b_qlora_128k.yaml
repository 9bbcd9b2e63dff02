# Llama 3.1 8B with QLoRA on 128K tokens, on one 16 GB GPU that supports bf16. The model is gated.
# Dolly's rows are short, so give it long rows of your own with data.train=FILE.
# Terms: meta-llama/Llama-3.1-8B-Instruct is under the Llama 3.1 Community License.
# databricks/databricks-dolly-15k is CC BY-SA 3.0.
extends: llama3_1_8b_qlora
data: {max_length: 131072}
train: {global_batch: 8}
hardware: {gpu: 16GiB, num_gpus: 1}
adapter: {r: 32, alpha: 64}
memory: {offload_activations: true}
