"""The meter, the leak guard and the explanation of running out."""
