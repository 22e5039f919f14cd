# Compact, index and score every night. It needs a service account `medspark` that may manage pods, services
# and config maps, and a Secret `medspark-s3` with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: medspark-nightly
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A night that hangs is ended after 22 hours, or it would forbid every later one. Its work so far is kept.
      activeDeadlineSeconds: 79200
      backoffLimit: 1
      template:
        spec:
          serviceAccountName: medspark
          restartPolicy: Never
          securityContext: { runAsNonRoot: true }
          containers:
            - name: driver
              image: medspark:latest
              imagePullPolicy: IfNotPresent
              resources:
                requests: { cpu: "1", memory: 4Gi }
              envFrom:
                - secretRef: { name: medspark-s3 }
              env:
                - { name: SOURCE, value: "s3://videos/incoming" }
                - { name: WORKSPACE, value: "s3://medspark/workspace" }
                - { name: POD_IP, valueFrom: { fieldRef: { fieldPath: status.podIP } } }
                - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
                - { name: POD_NAMESPACE, valueFrom: { fieldRef: { fieldPath: metadata.namespace } } }
              args:
                - bash
                - -c
                - |
                  submit() {
                    spark-submit --load-spark-defaults --properties-file /opt/medspark/conf/spark/kubernetes.conf \
                      --conf spark.driver.host="$POD_IP" --conf spark.kubernetes.driver.pod.name="$POD_NAME" \
                      --conf spark.kubernetes.namespace="$POD_NAMESPACE" "$@"
                  }
                  # Every step runs, so what was indexed is scored even when too much of the night failed.
                  status=0
                  submit /opt/medspark/jobs/compact.py -w "$WORKSPACE" \
                    --keep-hours 12 --keep-models 3 --keep-days 90 || status=$?
                  submit /opt/medspark/jobs/index.py "$SOURCE" -w "$WORKSPACE" --prune || status=$?
                  submit /opt/medspark/jobs/score.py -w "$WORKSPACE" || status=$?
                  exit $status
