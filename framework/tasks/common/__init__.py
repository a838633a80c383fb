"""What classification and regression share: inputs that go through processors, and a row of scores for each."""
