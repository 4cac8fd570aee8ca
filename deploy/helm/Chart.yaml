apiVersion: v2
name: baton
description: Routers, GPU nodes and state stores that serve a hybrid Qwen model
version: 0.1.0
appVersion: 0.1.0
