name: reconstruction
