"""Assignment of a roster's staff to rooms: reliefs, departures, breaks and call-ins."""
