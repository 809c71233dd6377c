"""`swarmpulse peer` as its volunteer sees it."""
