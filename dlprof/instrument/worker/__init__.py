"""The probe in whichever thread makes a DataLoader's batches, and its measurements."""
