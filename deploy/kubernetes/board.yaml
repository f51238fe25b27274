# The board, behind an Ingress that adds TLS. Its volume holds revoked sessions and column mappings.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: orcast-board
spec:
  replicas: 1
  serviceName: orcast-board
  selector:
    matchLabels: {app.kubernetes.io/component: board}
  template:
    metadata:
      labels: {app.kubernetes.io/component: board}
    spec:
      terminationGracePeriodSeconds: 20
      automountServiceAccountToken: false
      # Kubernetes would otherwise add ORCAST_* variables for each Service.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: board
          image: orcast
          args:
            - board
            - --config=/etc/orcast/settings.toml
            - --model=/models/live
            - --host=0.0.0.0
            - --port=8150
          envFrom:
            - secretRef: {name: orcast-environment}
          ports:
            - {name: http, containerPort: 8150}
          startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /live, port: http}, periodSeconds: 20, timeoutSeconds: 10}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          resources:
            requests: {cpu: 250m, memory: 1536Mi}
            limits: {memory: 1536Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: settings, mountPath: /etc/orcast, readOnly: true}
            - {name: model, mountPath: /models, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - {name: settings, configMap: {name: orcast-settings}}
        - {name: model, persistentVolumeClaim: {claimName: orcast-model, readOnly: true}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: orcast-board
spec:
  selector: {app.kubernetes.io/component: board}
  ports:
    - {name: http, port: 8150}
