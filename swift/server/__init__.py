"""An engine over HTTP: `swift rollout` and `swift deploy`."""
