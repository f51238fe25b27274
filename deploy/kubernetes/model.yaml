# Holds the live model in `live`, beside the candidate and previous models that `orcast refresh` keeps.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: orcast-model
spec:
  accessModes: [ReadWriteMany]
  resources: {requests: {storage: 2Gi}}
