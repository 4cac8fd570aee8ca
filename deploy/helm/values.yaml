# Built from deploy/Dockerfile and pushed to your registry.
image: ""
imagePullSecrets: []

# A Secret with the keys cluster.key and api.keys, and hf-token if the model is private.
secretName: baton

# hf:OWNER/REPO[:FILE], or a path under /data, which is each node's own volume.
model: hf:unsloth/Qwen3.6-35B-A3B-MTP-GGUF:MXFP4_MOE

# In each part, `options` are further command-line options, such as ["--ctx=65536"].
router:
  replicas: 2
  options: []
  serviceType: ClusterIP
  resources: {requests: {cpu: "1", memory: 512Mi}}
  nodeSelector: {}
  tolerations: []

node:
  replicas: 2
  options: []
  volume: {size: 64Gi, storageClass: ""}
  resources: {requests: {cpu: "4", memory: 16Gi}, limits: {nvidia.com/gpu: 1}}
  nodeSelector: {}
  tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]

store:
  replicas: 2
  options: []
  capacity: 100G
  # At least 1.25 times the capacity, and not a network file system.
  volume: {size: 140Gi, storageClass: ""}
  resources: {requests: {cpu: "2", memory: 8Gi}}
  nodeSelector: {}
  tolerations: []

# Lets only this release's pods reach its nodes and stores.
networkPolicy: true
