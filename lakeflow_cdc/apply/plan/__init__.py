"""Plans the next step of each route from message headers."""
