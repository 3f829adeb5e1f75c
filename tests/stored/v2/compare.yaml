device: cpu
envs: [{name: generated, train: 3, validation: 4, test: 2}]
backbones: [run/backbone]
arms: [oracle]
decoding: {length: 12}
probes: {tasks: 1, spans: 1, positions: 2}
