resources:
  gpu-quarter:
    cores: 25
  gpu-half:
    cores: 50
    memory: 16G
  example.com/notebook:
    memory: 2G
layouts:
  - nodes: [node2]
    slices:
      gpu-half: 2
  - model: mi300x
    gpus: [0]
    slices:
      example.com/notebook: 2
      gpu-half: 1
      gpu-quarter: 1
  - model: w7900
    slices:
      gpu-half: 2
