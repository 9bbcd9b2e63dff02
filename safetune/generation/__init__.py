"""Generating answers with a sharded model. Every command and objective goes through here.

requests.py       what is asked for, and what comes back
sampling.py       which requests share a batch, and which rank takes it
decoding.py       one batch, token by token
draws.py          from logits to tokens
row_selection.py  whether a model lets a batch share prompts and drop rows
    rollouts.py       the requests and seeds for answers that a model learns from
    vllm.py           the client of a vLLM server, which can draw those in our place
"""
