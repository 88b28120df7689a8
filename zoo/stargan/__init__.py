"""StarGAN-VC2: many-to-many voice conversion."""
