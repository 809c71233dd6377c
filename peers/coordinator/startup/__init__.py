"""From a coordinator's settings and state folder to a run that is ready to be served."""
