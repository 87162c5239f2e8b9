apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 2
  template:
    spec:
      containers:
        - name: server
          resources:
            limits:
              cpu: 500m
              amd.com/gpu: 1
              amd.com/gpumem: 16384
              amd.com/gpucores: 25
        - name: log
---
apiVersion: v1
kind: Service
metadata:
  name: chat
---
apiVersion: batch/v1
kind: Job
metadata:
  name: tune
spec:
  template:
    spec:
      containers:
        - name: train
          resources:
            limits:
              mthreads.com/vgpu: 1
              mthreads.com/sgpu-memory: 64
              mthreads.com/sgpu-core: 4
