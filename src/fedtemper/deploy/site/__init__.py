"""All that runs at a site, beside the client update and the evaluation that simulations use too."""
