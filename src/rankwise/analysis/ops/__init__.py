"""Where one rank's time goes, operator by operator."""
