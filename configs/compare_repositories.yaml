# Repository-level tasks, after Li et al.'s study of diffusion LMs for code, for GPUs of 80 GB. IT HAS NOT BEEN RUN.
# RepoQA's file comes from the releases of github.com/evalplus/repoqa_release; put it in the current folder.
# A length that a backbone's context can't hold costs only that backbone's row there, and the report names it.
device: cuda
envs:
  - name: repoqa
    data: repoqa-2024-06-23.json.gz
    tokenizer: codellama/CodeLlama-7b-Instruct-hf  # the one that RepoQA counts with
    sweeps: {context: [1024, 2048, 4096, 8192, 16384]}
  - name: repobench
    levels: [16k]  # long records, so that each length cuts them differently
    tokenizer: codellama/CodeLlama-7b-Instruct-hf
    sweeps: {context: [1024, 2048, 4096, 8192, 16384]}
  - name: swebench  # writes predictions; to read the harness's verdicts, run again with envs.2.results=FOLDER
    data: princeton-nlp/SWE-bench_bm25_13K  # not only Verified: judge with --dataset_name SWE-bench/SWE-bench
arms: [none]
decoding: {length: 512, order: confidence, temperature: 0.0}
evaluation: {tasks: 100}
probes: null
backbones:
  - model: Dream-org/Dream-Coder-v0-Instruct-7B
  - model: apple/DiffuCoder-7B-cpGRPO
  - model: ByteDance-Seed/Seed-Coder-8B-Instruct
    engine: transformers
