"""One handler for each kind of tracked object. Each mends what its plain `state_dict` leaves out or gets wrong."""
