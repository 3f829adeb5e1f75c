"""The one sampler: settings, schedules, orders, noise and anchor placement."""
