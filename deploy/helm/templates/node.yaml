{{- $part := list $ "node" -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "baton.name" $part }}
  labels: {{- include "baton.labels" $part | nindent 4 }}
spec:
  {{- include "baton.stateful" $part | nindent 2 }}
  {{- include "baton.workload" $part | nindent 2 }}
            - --listen=tcp://0.0.0.0:7101
            - --name=$(POD_NAME)
            - {{ print "--model=" .Values.model | quote }}
            - --store=tcp://{{ .Release.Name }}-store:7001
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: {{ .Values.secretName }}, key: hf-token, optional: true}}
          ports: [{name: node, containerPort: 7101}]
          # A node listens once its model is loaded. It needs no liveness probe, as it exits when its GPU hangs.
          readinessProbe: {tcpSocket: {port: node}, periodSeconds: 2}
