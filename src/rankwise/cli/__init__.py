"""One module per verb: parse, call, print. Heavy imports happen inside the commands."""
