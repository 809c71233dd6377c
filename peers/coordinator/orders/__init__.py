"""What an organiser can order. To add a command, write its `Order` in a file here, and name it in `ORDERS`.

That gives it flags, help, and delivery from an operator's machine. This file imports nothing, so that
`swarmpulse --help` stays quick.
"""

# Each command's class in this package, and its summary.
ORDERS = {
    "stop": ("stop:Stop", "end a run, also while its coordinator is down"),
    "pause": ("pause:Pause", "make all peers wait, or only your own"),
    "resume": ("pause:Resume", "let paused peers go on"),
    "checkpoint": ("checkpoint:Checkpoint", "make all peers save now"),
    "extend": ("extend:Extend", "give a run more time or a higher target, or reopen it"),
    "tune": ("tune:Tune", "change a sparse run's learning rate or batch size"),
    "rollback": ("rollback:RollBack", "return a sparse run to an earlier step"),
    "ban": ("lists:Ban", "take a peer out of all figures"),
    "revoke": ("lists:Revoke", "shut out the holders of an invitation"),
    "standby": ("lists:Standby", "authorise a standby coordinator"),
    "operator": ("lists:Operator", "authorise a key to steer from another machine"),
}
