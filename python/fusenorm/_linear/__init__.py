"""The one autograd step of linear layers, for `fusenorm.nn` and for `patch`."""
