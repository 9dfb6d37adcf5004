"""What every other part uses: trees and layouts of tensors, global settings, and what an accelerator adds."""
