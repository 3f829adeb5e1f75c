# Purpose: Run ten open models on HumanEval and MBPP, and show their published scores beside ours.
# Command: compare
# Hardware: GPUs, 40 GB
# Time: not run
#
# The models are those of Li et al.'s study of diffusion LMs for code. The study's exact prompts and settings aren't
# known, so expect the scores to differ. Its MBPP is the test split of 500 problems. It gives no scores for HumanEval+
# or MBPP+, so those come from DiffuCoder's paper.
device: cuda
envs:
  - {name: humaneval}
  - {name: humaneval_plus}
  - {name: mbpp}
  - {name: mbpp_plus}
arms: [none]
decoding: {length: 512, order: confidence, temperature: 0.0}  # one token a step
backbones:
  - model: GSAI-ML/LLaDA-8B-Instruct
    published:
      - {source: "Li et al., arXiv 2509.11252, earlier version", scores: {humaneval: 45.1, mbpp: 39.4}}
      - {source: "Gong et al., arXiv 2506.20639", scores: {humaneval_plus: 31.7, mbpp_plus: 28.6}}
  - model: GSAI-ML/LLaDA-1.5
    published:
      - {source: "Li et al., arXiv 2509.11252, earlier version", scores: {humaneval: 43.3, mbpp: 40.4}}
  - model: Dream-org/Dream-v0-Instruct-7B
    published:
      - {source: "Li et al., arXiv 2509.11252, earlier version", scores: {humaneval: 56.7, mbpp: 56.8}}
      - {source: "Gong et al., arXiv 2506.20639", scores: {humaneval_plus: 53.7, mbpp_plus: 56.1}}
  - model: Dream-org/Dream-Coder-v0-Instruct-7B
    published:
      - {source: "Li et al., arXiv 2509.11252, earlier version", scores: {humaneval: 76.2, mbpp: 65.8}}
  - model: Dream-org/DreamOn-v0-7B
    family: dream  # runs it on a canvas of fixed length, which DreamOn would otherwise grow and shrink
    published:
      - {source: "Li et al., arXiv 2509.11252, earlier version", scores: {humaneval: 51.2, mbpp: 53.0}}
  - model: apple/DiffuCoder-7B-cpGRPO
    published:
      - {source: "Li et al., arXiv 2509.11252, earlier version", scores: {humaneval: 69.5, mbpp: 64.2}}
      - {source: "Gong et al., arXiv 2506.20639", scores: {humaneval_plus: 68.3, mbpp_plus: 67.5}}
  - model: Qwen/Qwen3-8B
    engine: transformers
    decoding: {length: 1024}
    published:
      - {source: "Li et al., arXiv 2509.11252, earlier version", scores: {humaneval: 82.9, mbpp: 68.8}}
  - model: ByteDance-Seed/Seed-Coder-8B-Instruct
    engine: transformers
    decoding: {length: 1024}
    published:
      - {source: "Li et al., arXiv 2509.11252, earlier version", scores: {humaneval: 84.8, mbpp: 70.8}}
  - model: deepseek-ai/deepseek-coder-6.7b-instruct
    engine: transformers
    decoding: {length: 1024}
    published:
      - {source: "Li et al., arXiv 2509.11252, earlier version", scores: {humaneval: 77.4, mbpp: 64.0}}
  - model: codellama/CodeLlama-7b-Instruct-hf
    engine: transformers
    decoding: {length: 1024}
    published:
      - {source: "Li et al., arXiv 2509.11252, earlier version", scores: {humaneval: 40.2, mbpp: 39.6}}
