"""How weights follow their gradients: update rules, schedules and the weight average."""
