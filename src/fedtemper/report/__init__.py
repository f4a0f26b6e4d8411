"""Tables, plots and the HTML page, from run directories alone."""
