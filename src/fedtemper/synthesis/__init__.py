"""GAN images for clients with little data. Generator and images never leave the client."""
