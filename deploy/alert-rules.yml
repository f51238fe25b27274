# Prometheus rules for workers on the wall clock, scraped as the job `orcast`.
groups:
  - name: orcast
    rules:
      - alert: OrcastNoWorker
        expr: absent(orcast_ready{job="orcast"} == 1)
        for: 1m
        labels: {severity: page}
        annotations: {summary: No worker is ready. Phone the rooms until one is.}
      - alert: OrcastWorkerNotReady
        expr: orcast_ready == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} has not caught up, so its rooms get no forecasts."}
      - alert: OrcastForecastsStale
        expr: max by (instance, stage) (orcast_forecast_age_seconds) > 150
        labels: {severity: page}
        annotations: {summary: "{{ $labels.instance }} has missed two minutes of {{ $labels.stage }}."}
      - alert: OrcastFeedStale
        expr: max by (site) (orcast_stale_feed) == 1
        labels: {severity: page}
        annotations: {summary: "Records from {{ $labels.site }} have stopped. Check the interface; the board says since when."}
      - alert: OrcastLagging
        expr: max by (instance) (orcast_behind_seconds) > 8 and sum by (instance) (orcast_lag_messages) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is barely keeping up. Add a worker."}
      - alert: OrcastCommitsFailing
        expr: sum by (cause) (increase(orcast_commit_failures_total[10m])) > 20
        labels: {severity: warning}
        annotations: {summary: "Commits keep failing: {{ $labels.cause }}."}
      - alert: OrcastRejecting
        expr: sum(increase(orcast_rejections_total[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "Records were rejected. See `orcast subscribe rejected --from-start`."}
      - alert: OrcastMessagesLost
        expr: sum(increase(orcast_messages_lost_total[1h])) > 0
        labels: {severity: page}
        annotations: {summary: "Kafka deleted records before a worker read them. Check `orcast topics`."}
      - alert: OrcastModelRefused
        expr: orcast_model_refused == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} can't load the new model, and would not start again with it."}
      - alert: OrcastFallingBack
        expr: sum(increase(orcast_fallback_forecasts_total[10m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The network is failing on some cases, which get the Bayesian forecast."}
      - alert: OrcastOverconfident
        expr: >-
          sum(increase(orcast_live_covered_total[7d])) / sum(increase(orcast_live_error_minutes_count[7d])) < 0.7
          and sum(increase(orcast_live_error_minutes_count[7d])) > 1000
        labels: {severity: warning}
        annotations: {summary: "Under 70% of the 80% intervals held the end this week. Evaluate, and train again."}
  # For `orcast archive --port` and `orcast notify --port`, scraped under any job.
  - name: orcast-followers
    rules:
      - alert: OrcastArchiveNotRunning
        expr: absent(orcast_archive_lag_seconds)
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Nothing is saving the records. Start `orcast archive`."}
      - alert: OrcastArchiveLagging
        expr: orcast_archive_lag_seconds > 900
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "The archive is over a quarter of an hour behind the topics."}
      - alert: OrcastFollowerCutOff
        expr: time() - orcast_follower_checked_timestamp_seconds > 300
        labels: {severity: page}
        annotations: {summary: "`orcast {{ $labels.command }}` has not reached Kafka for five minutes."}
      - alert: OrcastFollowerLostMessages
        expr: orcast_follower_lost_messages > 0
        labels: {severity: page}
        annotations: {summary: "Kafka deleted messages before `orcast {{ $labels.command }}` had read them."}
      - alert: OrcastNotifyFailing
        expr: orcast_notify_waiting > 0
        for: 5m
        labels: {severity: page}
        annotations: {summary: "Alerts are not reaching {{ $labels.destination }}. Phone them."}
      - alert: OrcastListenerNotReady
        expr: orcast_hl7_ready == 0
        for: 2m
        labels: {severity: page}
        annotations: {summary: "The HL7 listener {{ $labels.instance }} can't store messages. Check Kafka and its disk."}
      - alert: OrcastListenerDropping
        expr: sum by (cause) (increase(orcast_hl7_dropped_entries_total[1h])) > 0
        labels: {severity: warning}
        annotations: {summary: "Acknowledged HL7 entries found no case ({{ $labels.cause }}). The listener's log says why."}
      - alert: OrcastListenerRefusing
        expr: sum(increase(orcast_hl7_messages_total{outcome="refused"}[10m])) > 0
        labels: {severity: warning}
        annotations: {summary: "HL7 messages were refused. The listener's log names the field."}
