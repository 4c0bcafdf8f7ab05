"""Sources that are read in order: pipes and ROS bags."""
