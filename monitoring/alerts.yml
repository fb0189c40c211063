# Prometheus rules for the metrics of rankwise watch and rankwise record. docs/monitoring.md explains them.
# They expect a scrape at least once a minute.
groups:
  - name: rankwise
    rules:
      # The file stays when its job or its watcher has gone, and a watcher that takes over on another host writes a
      # second copy. So the alerts read only the newest copy, and only while it is fresh and the job is running.
      - record: rankwise:job_running:newest
        expr: |
          rankwise_job_running == 1
          and on (run, instance) topk by (run) (1, rankwise_watcher_timestamp_seconds)

      - record: rankwise:job_running:fresh
        expr: |
          rankwise:job_running:newest
          and on (run, instance) (time() - rankwise_watcher_timestamp_seconds <= 120)

      # The watcher has already waited for evidence, so this rule does not wait again.
      - alert: RankwiseAlertOpen
        expr: |
          max by (run, kind) (rankwise_alerts_open and on (run, instance) rankwise:job_running:fresh) > 0
        labels:
          severity: '{{ if eq $labels.kind "no_progress" }}critical{{ else }}warning{{ end }}'
        annotations:
          summary: "Run {{ $labels.run }} has an open {{ $labels.kind }} alert."
          description: >-
            Run rankwise analyze on the run's folder. It says when the trouble began, what it costs and what to do,
            and it names the ranks if only some are to blame.

      # A restart sets the count back to 0, so this asks whether it has changed, and not whether it has grown.
      - alert: RankwiseNoStep
        expr: |
          max by (run) (changes(rankwise_steps_total[5m30s])) == 0
          and on (run) rankwise:job_running:fresh
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "Run {{ $labels.run }} has taken no step for at least 10 minutes."
          description: >-
            Run rankwise analyze on the run's folder to see where each rank is, and start with the ranks that are not
            waiting. If the job's start-up, evaluation or saving takes this long, lengthen this rule's wait.

      # By host, because its ranks tend to fall silent together.
      - alert: RankwiseHeartbeatStale
        expr: |
          max by (run, host) (rankwise_heartbeat_age_seconds and on (run, instance) rankwise:job_running:fresh) > 60
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: >-
            A rank of run {{ $labels.run }} on {{ $labels.host }} has been silent for {{ $value | humanizeDuration }}.
          description: >-
            The rank was killed or is frozen, or it cannot write to the run's folder. Check that the host is up and
            reaches the folder, and look in its kernel log for an out-of-memory kill or a GPU error.

      - alert: RankwiseStepsSlow
        expr: |
          max by (run) (
            rankwise_step_seconds / rankwise_step_usual_seconds
            and on (run, instance) rankwise:job_running:fresh
          ) > 1.2
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: 'Steps of run {{ $labels.run }} take {{ $value | printf "%.1f" }} times as long as usual.'
          description: >-
            Run rankwise analyze on the run's folder to see which phase grew, and on which ranks. If it grew on all of
            them, look at what they share, such as the storage, the network or a change of batch size.

      - alert: RankwiseRankLate
        expr: |
          max by (run, rank, host) (
            rankwise_lateness_seconds / ignoring (rank, host) group_left () rankwise_step_seconds
            and on (run, instance) rankwise:job_running:fresh
          ) > 0.1
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: >-
            Rank {{ $labels.rank }} of run {{ $labels.run }} on {{ $labels.host }} is late by
            {{ $value | humanizePercentage }} of a step.
          description: >-
            Run rankwise analyze on the run's folder to see whether the job waits for this rank, and why. If the cause
            is the host, run rankwise doctor there. The later stages of a pipeline are late by design, so silence this
            alert for such a run.

      # At the end of a job, the watcher may spend two minutes on its last profiles before it writes again.
      - alert: RankwiseWatcherStopped
        expr: |
          max by (run) (time() - rankwise_watcher_timestamp_seconds and on (run, instance) rankwise:job_running:newest)
          > 120
        for: 3m
        labels:
          severity: warning
        annotations:
          summary: "The metrics of run {{ $labels.run }} have not been updated for {{ $value | humanizeDuration }}."
          description: >-
            The run's other alerts are off until they are. If the job is still running, run rankwise watch on its
            folder with the same --prometheus. If it was killed together with its watcher, delete its .prom file.

      # A job that is killed in a hang leaves its last age in the file, so the age must still be changing.
      - alert: RankwiseCollectiveStuck
        expr: |
          max by (instance) (
            rankwise_collective_oldest_open_seconds > 300
            and changes(rankwise_collective_oldest_open_seconds[3m30s]) > 0
          )
        labels:
          severity: critical
        annotations:
          summary: "A collective on {{ $labels.instance }} has been open for {{ $value | humanizeDuration }}."
          description: >-
            The ranks on this host are probably waiting for another rank. Run rankwise hang on the recording's folder
            to find the rank that has not made the call.
