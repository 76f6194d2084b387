# Runs one orchestrator command on KubeRay 1.5.1 or later, and resumes it when the job is retried.
# Change the lines marked EDIT, then `kubectl apply -f` this file. See docs/reference/cluster.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: orchestrator-job
data:
  job.sh: |
    set -eu
    # EDIT: a folder or s3:// address for this job alone. Whatever run it holds is resumed.
    where=output_dir=/shared/outputs/first-sweep
    runs=$(orchestrator runs "$where" --json)
    if [ "$runs" != "[]" ]; then
      # A fresh pod does not know that it made the run, so only you may write to that folder.
      exec orchestrator resume last "$where" --trust-code
    fi
    # EDIT: the command.
    exec orchestrator -m +exp=digits optim.lr=0.01,0.03,0.1 \
      resources.gpus=0.5 resources.cpus=4 cluster.autoscales=true "$where"
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: orchestrator
spec:
  entrypoint: sh /etc/orchestrator/job.sh
  # Each retry gets a new cluster.
  backoffLimit: 10
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    # The command runs on the head, so keep that off nodes that get pre-empted.
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              # EDIT: an image with orchestrator and ray[default], and wget for KubeRay 1.5's probes.
              image: &image orchestrator:0.3.0
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - &shared-mount {name: shared, mountPath: /shared}
                - {name: job, mountPath: /etc/orchestrator}
          volumes:
            # EDIT: a ReadWriteMany claim for the outputs and the data.
            - &shared {name: shared, persistentVolumeClaim: {claimName: shared}}
            - {name: job, configMap: {name: orchestrator-job}}
    workerGroupSpecs:
      - groupName: gpu
        # EDIT: the number and size of the workers.
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  requests: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - *shared-mount
            volumes:
              - *shared
