"""Describes and meters a loader of any library, for trials and watched scripts alike."""
