{{/* Each of these takes (list $ PART), where PART is router, node or store. */}}

{{- define "baton.name" -}}
{{ (first .).Release.Name }}-{{ last . }}
{{- end }}

{{- define "baton.labels" -}}
app.kubernetes.io/name: baton
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The replicas, selector and pod template of a workload. It ends inside the container, at its arguments. */}}
{{- define "baton.workload" -}}
{{- $values := (first .).Values }}
{{- $part := index $values (last .) -}}
replicas: {{ $part.replicas }}
selector:
  matchLabels: {{- include "baton.labels" . | nindent 4 }}
template:
  metadata:
    labels: {{- include "baton.labels" . | nindent 6 }}
  spec:
    automountServiceAccountToken: false
    enableServiceLinks: false # a Service named baton would set BATON_PORT
    terminationGracePeriodSeconds: 45
    imagePullSecrets: {{ toJson $values.imagePullSecrets }}
    nodeSelector: {{ toJson $part.nodeSelector }}
    tolerations: {{ toJson $part.tolerations }}
    topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {{- include "baton.labels" . | nindent 12 }}
    securityContext:
      runAsNonRoot: true
      runAsUser: 10001
      fsGroup: 10001
      fsGroupChangePolicy: OnRootMismatch
      seccompProfile: {type: RuntimeDefault}
    volumes:
      - name: secrets
        secret:
          secretName: {{ $values.secretName }}
          defaultMode: 0440
          items:
            - {key: cluster.key, path: cluster.key}
            {{- if eq (last .) "router" }}
            - {key: api.keys, path: api.keys}
            {{- end }}
    containers:
      - name: {{ last . }}
        image: {{ required "set `image` to one built from deploy/Dockerfile" $values.image | quote }}
        resources: {{ toJson $part.resources }}
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
        volumeMounts:
          - {name: secrets, mountPath: /etc/baton, readOnly: true}
          {{- if $part.volume }}
          - {name: data, mountPath: /data}
          {{- end }}
        args:
          - {{ last . }}
          - --cluster-key=/etc/baton/cluster.key
          {{- range $part.options }}
          - {{ quote . }}
          {{- end }}
{{- end }}

{{/* What a StatefulSet adds to that. */}}
{{- define "baton.stateful" -}}
{{- $volume := (index (first .).Values (last .)).volume -}}
serviceName: {{ include "baton.name" . }}
podManagementPolicy: Parallel
volumeClaimTemplates:
  - metadata: {name: data}
    spec:
      accessModes: [ReadWriteOnce]
      resources: {requests: {storage: {{ $volume.size }}}}
      {{- with $volume.storageClass }}
      storageClassName: {{ . }}
      {{- end }}
{{- end }}
