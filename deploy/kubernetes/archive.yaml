# The archiver. An archive has one writer.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: orcast-archive
spec:
  replicas: 1
  serviceName: orcast-archive
  selector:
    matchLabels: {app.kubernetes.io/component: archive}
  template:
    metadata:
      labels: {app.kubernetes.io/component: archive}
    spec:
      terminationGracePeriodSeconds: 20
      automountServiceAccountToken: false
      # Kubernetes would otherwise add ORCAST_* variables for each Service.
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: archive
          image: orcast
          args:
            - archive
            - --out=/data/archive
            - --host=0.0.0.0
            - --port=8151
          envFrom:
            - secretRef: {name: orcast-environment}
          ports:
            - {name: http, containerPort: 8151}
          startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 5, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /live, port: http}, periodSeconds: 20, timeoutSeconds: 10}
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: settings, mountPath: /etc/orcast, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        - {name: settings, configMap: {name: orcast-settings}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 50Gi}}
---
apiVersion: v1
kind: Service
metadata:
  name: orcast-archive
spec:
  selector: {app.kubernetes.io/component: archive}
  ports:
    - {name: http, port: 8151}
