"""From an intercepted op to launches: plans, the queue of deferred work, views and the fallback."""
