"""What our trainers and planners share."""
