# Purpose: Compare three 7-8B models on RepoQA, RepoBench and SWE-bench, at several context lengths.
# Command: compare
# Hardware: GPUs, 80 GB
# Time: not run
#
# It follows Li et al.'s study of diffusion LMs for code. Download RepoQA's file from the releases of
# github.com/evalplus/repoqa_release, and put it in the current folder.
# If a length doesn't fit a backbone's context, that one row is skipped, and the report says so.
device: cuda
envs:
  - name: repoqa
    data: repoqa-2024-06-23.json.gz
    tokenizer: codellama/CodeLlama-7b-Instruct-hf  # RepoQA measures its contexts with this tokenizer
    sweeps: {context: [1024, 2048, 4096, 8192, 16384]}
  - name: repobench
    levels: [16k]  # these records are long, so each context length cuts them differently
    tokenizer: codellama/CodeLlama-7b-Instruct-hf
    sweeps: {context: [1024, 2048, 4096, 8192, 16384]}
  - name: swebench  # writes predictions for SWE-bench's harness; read its verdicts with envs.2.results=FOLDER
    data: princeton-nlp/SWE-bench_bm25_13K  # the full set, so give the harness --dataset_name SWE-bench/SWE-bench
arms: [none]
decoding: {length: 512, order: confidence, temperature: 0.0}
evaluation: {tasks: 100}
probes: null
backbones:
  - model: Dream-org/Dream-Coder-v0-Instruct-7B
  - model: apple/DiffuCoder-7B-cpGRPO
  - model: ByteDance-Seed/Seed-Coder-8B-Instruct
    engine: transformers
